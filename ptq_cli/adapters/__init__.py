"""A PEFT LoRA adapter and its base, seen as the merged model. peft is never imported."""
