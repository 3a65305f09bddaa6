"""One scripted agent on Handrail and on other durable runtimes, measured in one sitting."""
