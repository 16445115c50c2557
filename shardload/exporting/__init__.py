"""Writing any checkpoint in another format, in bounded memory."""
