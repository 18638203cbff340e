"""The embedded inference engine. Only this subpackage imports torch and transformers."""
