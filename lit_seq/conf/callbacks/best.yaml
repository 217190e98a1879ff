# @package callbacks.best
_target_: lightning.pytorch.callbacks.ModelCheckpoint
dirpath: ${oc.select:checkpoint.dirpath,null}
filename: best
monitor: val/loss
mode: min
save_on_train_epoch_end: false  # save after each validation instead
enable_version_counter: false
