"""Images between their files and the kernels: records, decoding, and the forms of pixels."""
