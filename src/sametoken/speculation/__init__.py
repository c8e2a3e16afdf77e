"""Drafters guess a sequence's next tokens. A guess can only save time: it is kept when the target picks it too."""
