"""Running a plan. The protocol is stages.olg; here are the gateway's steps through a plan, and each site's work."""
