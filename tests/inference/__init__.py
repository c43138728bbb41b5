"""Unit tests of `pstrat/inference`, against closed forms and other libraries."""
