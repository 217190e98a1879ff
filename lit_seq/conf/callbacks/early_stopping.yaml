# @package callbacks.early_stopping
_target_: lightning.pytorch.callbacks.EarlyStopping
monitor: val/loss
mode: min
patience: 3  # the number of validation runs without improvement
check_on_train_epoch_end: false
