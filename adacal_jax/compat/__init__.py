"""Migrations from the formats that earlier releases stored, and the released keys of `results.json`.

Every function here maps plain JSON or arrays to plain JSON or arrays. Other packages call them when they read
or write a file, and hold no knowledge of old formats themselves.
"""
