"""An attempt's files, as the bot handles them: inputs, scratch, uploads and the outbox."""
