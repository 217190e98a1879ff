_target_: lit_seq.Frames
column: null  # default: the field's name
features: null  # default: the size of the first frame in the training split
dtype: float32  # the stored type: float32 or float16
directory: null  # if set, a cell is the path of a .npy file in this directory
max_length: null
overflow: null  # split, truncate, crop, drop or error
