"""Communication: which ranks share the tables, and how bytes and Python objects move among them."""
