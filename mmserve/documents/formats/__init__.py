"""Each model's prompts and markup."""
