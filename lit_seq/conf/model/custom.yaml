# Any LightningModule: model=package.module.Class selects this, and +model.NAME=VALUE adds an argument.
_target_: ???
_convert_: all
