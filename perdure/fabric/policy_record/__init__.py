"""The policies that workers must have, as the database records them."""
