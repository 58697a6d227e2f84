"""Keep the leaders' engines running, and on the trainer's weights."""
