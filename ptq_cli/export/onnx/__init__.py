"""Writing a release as ONNX. Importing a module of this folder needs the packages of the extra `onnx`."""
