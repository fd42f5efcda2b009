"""List the words that name a split, in the names of folders and shards and in file lists."""

# Each word's split. Of several held-out splits, the first one here is the test set.
SPLIT_OF = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
# In a path, dev and eval often mean something else. In a column of a list they do not.
SPLITS_IN_LISTS = {*SPLIT_OF, "dev", "eval"}
