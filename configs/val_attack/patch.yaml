defaults: [/attack/patch@_here_]
