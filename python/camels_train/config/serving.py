"""The settings of `camels serve`. Each is a flag of it, and a keyword of `serve`."""

from camels_train.config.options import Options, option

TOKEN_VARIABLE = "CAMELS_TOKEN"


class ServeSettings(Options):
    host: str = option("127.0.0.1", "The address. On any but loopback, all routes need the token.")
    port: int = option(8000, "0 takes a free one.", at_least=0, below=2**16)
    token_file: str = option(
        "",
        "A file with the token that changes need. It is made if it does not exist. By default the "
        f"token is ${TOKEN_VARIABLE}, and without one the server only predicts.",
    )
    max_body_bytes: int = option(2**23, "The most bytes in a request's body.", at_least=1024)
    max_rows: int = option(1000, "The most inputs in a request.", at_least=1)
    max_pixels: int = option(50_000_000, "The most pixels in all images of a request.", at_least=1)
    device: str = option("cpu", "cpu, cuda, cuda:N or mps: where the encoder runs.")
