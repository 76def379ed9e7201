"""One module or package for each API, which translates it to the runtime's one request.

A new route goes in its dialect's `add_routes`. A new dialect has that function too, and is listed
in `app.DIALECTS`. For a route that runs the model, subclass `GenerationFields` for the request
and `ResponseBuilder` for the response. `llama.py` is the shortest example.
"""
