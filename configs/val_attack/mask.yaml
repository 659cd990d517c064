defaults: [/attack/mask@_here_]
