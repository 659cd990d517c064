defaults: [/attack/standard@_here_]
