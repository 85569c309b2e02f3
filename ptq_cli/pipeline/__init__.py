"""`ptq quantize`: the loop that joins every stage."""
