"""Tests that scripts/matrix.sh runs in other environments. Their names keep pytest from collecting them here."""
