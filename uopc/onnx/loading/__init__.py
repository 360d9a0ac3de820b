"""From an ONNX file to a Program.

`reader.py` parses the model. `importer.py` translates its nodes, with a symbol table (`scope.py`)
and ONNX's own type inference (`schemas.py`). `precision.py` then rewrites the Program. For
inference, `const_fold.py` last evaluates what depends only on weights.
"""
