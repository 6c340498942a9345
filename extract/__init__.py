"""Everything that runs the model. Only this package imports torch and transformers."""

from cogex.schemas.errors import require_extra

require_extra("extract", "torch", "transformers", "accelerate")
