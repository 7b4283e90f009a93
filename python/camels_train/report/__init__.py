"""`camels report`: what runs measured, as figures and one self-contained page."""
