"""Result files, statistics, tables and plots."""
