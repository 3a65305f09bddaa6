"""Agents behind the background mode of OpenAI's Responses API."""
