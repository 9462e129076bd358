"""Users' labelled data in, labelled data out. Nothing here knows of engines or diffusion."""
