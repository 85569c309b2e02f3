"""A PEFT adapter and its base, seen as the merged model. The usual LoRA needs neither peft nor torch."""
