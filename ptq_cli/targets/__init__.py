"""All that ptq knows of each runtime. A folder's `target.py` has the value that the rest of the program asks."""
