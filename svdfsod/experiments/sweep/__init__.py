"""A whole table's runs, from base training on."""
