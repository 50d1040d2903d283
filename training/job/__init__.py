"""From a config to a job, before any rank starts."""
