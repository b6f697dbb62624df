"""The oracle: what each source and stage means, as a plain generator. Importing a file registers its meanings."""
