"""Reads molecules with RDKit. It is imported only for molecule data."""

from sslkit.errors import import_optional

import_optional("molecules", "rdkit")
