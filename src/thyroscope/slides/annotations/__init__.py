"""Reading and writing annotation files, and assigning annotations to scan regions."""
