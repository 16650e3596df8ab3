"""Containers of images: directories, tables, arrays, shards and packs."""
