"""Primitives, tracers, trees and graphs. No operation's mathematics lives here."""
