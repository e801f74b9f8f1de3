# Your own network, as in model=my_package.my_module.MyNet. Other keys go to its constructor.
name: null
