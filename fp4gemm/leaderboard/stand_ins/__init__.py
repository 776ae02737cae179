"""What a submission has in place of the definitions that read files or list every back end."""
