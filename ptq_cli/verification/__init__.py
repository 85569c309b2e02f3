"""`ptq verify`: each check is a function from a release to the sentences that say what is wrong with it."""
