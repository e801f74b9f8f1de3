# Your own task, as in task=my_package.my_module.MyTask. Other keys are its arguments.
name: null
