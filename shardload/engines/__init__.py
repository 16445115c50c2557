"""The plugins for vLLM and SGLang. This file stays empty, since engines import it for every user."""
