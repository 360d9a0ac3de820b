"""From an ONNX file to a Program.

`reader.py` parses the model. `importer.py` translates its nodes, with a symbol table (`scope.py`)
and ONNX's own type inference (`schemas.py`). `precision.py` then rewrites the Program. For
inference, `inference.py` last drops what no output needs.
"""

MAIN = "forward"  # The graph that is the model.
