"""The words by which code knows a reason. Stored results hold them, so they never change."""

OUT_OF_MEMORY = "out of memory"
LARGER_THAN_THE_GPU = "and the GPU has"
OPEN_FILES = "open files"
NOT_STREAMED = "the server sends nothing until its whole answer is made"
OTHER_SIDE_FAILED = "the other side failed: "
