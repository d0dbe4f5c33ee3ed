"""What the classes for Hugging Face and Lightning share. Nothing here imports a framework."""
