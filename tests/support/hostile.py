"""Schemas that llguidance cannot survive."""

ENDLESS_SCHEMA = {"type": "integer", "multipleOf": 1 << 30}


def chain_schema(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "boolean"}}}
