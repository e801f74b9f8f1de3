# Your own network, as in `model=my_package.MyNet`. Other `model.*` keys are its class's arguments.
name: null
