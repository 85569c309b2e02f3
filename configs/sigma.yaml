# Clips at the magnitudes' mean plus k standard deviations.
scales:
  strategy: sigma
  k: fitted # by each block's error; a number fixes it
