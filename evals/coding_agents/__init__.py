"""Has the real Codex CLI and Claude Code finish tasks against ws-host."""
