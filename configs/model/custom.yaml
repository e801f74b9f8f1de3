# Your own network, as in model=my_package.my_module.MyNet. Other keys are its arguments.
name: null
