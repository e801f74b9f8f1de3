# A network of your own, as model=my_package.my_module.MyNet. Other keys are its arguments.
name: null
