"""An episode's messages, as token ids for the model and as rows for the trainer."""
